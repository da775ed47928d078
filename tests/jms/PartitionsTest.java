import static org.junit.Assert.assertEquals;

import java.util.Map;
import java.util.TreeMap;
import javax.jms.Connection;
import javax.jms.Message;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.Session;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.command.ActiveMQQueue;
import org.junit.ClassRule;
import org.junit.Test;

/** Queues that begin with "split" have six partitions, on b, c and d. */
public final class PartitionsTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);

    @Override
    Network network() {
        return NETWORK;
    }

    @Test
    public void groupsKeepTheirOrderThroughTransactionsOverSeveralPartitions() throws Exception {
        ActiveMQQueue split = new ActiveMQQueue("split." + name);
        Session sending = session("a", Session.SESSION_TRANSACTED, "");
        MessageProducer producer = sending.createProducer(split);
        Map<String, String> sent = new TreeMap<>();
        for (int number = 0; number < 60; number++) {
            Message message = sending.createTextMessage(" " + number);
            message.setStringProperty("JMSXGroupID", "group" + number % 12);
            producer.send(message);
            sent.merge("group" + number % 12, text(message), String::concat);
            if (number % 5 == 4) {
                sending.commit();
            }
        }
        Session taking = session("c", Session.SESSION_TRANSACTED, "");
        MessageConsumer consumer = taking.createConsumer(split);
        Map<String, String> taken = new TreeMap<>();
        for (int count = 0; count < 60; count++) {
            Message message = next(consumer);
            assertEquals(split, message.getJMSDestination());
            taken.merge(message.getStringProperty("JMSXGroupID"), text(message), String::concat);
        }
        taking.commit();
        assertEquals(sent, taken);
        awaitStored("queue:split." + name, 0);
    }

    @Test
    public void aFailoverConnectionKeepsItsOrderWithNoGroup() throws Exception {
        ActiveMQQueue split = new ActiveMQQueue("split." + name);
        Connection connection = new ActiveMQConnectionFactory("failover:(" + url("a", "") + ")").createConnection();
        try {
            send(connection.createSession(false, Session.AUTO_ACKNOWLEDGE), split, numbers(40));
        } finally {
            connection.close();
        }
        expect(session("d").createConsumer(split), numbers(40));
    }
}
