import static org.junit.Assert.assertNull;

import javax.jms.Connection;
import javax.jms.DeliveryMode;
import javax.jms.MessageConsumer;
import javax.jms.MessageProducer;
import javax.jms.Session;
import org.apache.activemq.command.ActiveMQTopic;
import org.junit.ClassRule;
import org.junit.Test;

/** A retroactive consumer gets what its topics retain, and then what is new. */
public class RetroactiveTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);

    @Override
    Network network() {
        return NETWORK;
    }

    private static ActiveMQTopic retroactive(String name) {
        return new ActiveMQTopic(name + "?consumer.retroactive=true");
    }

    @Test
    public void itGetsTheLastValueOfEachTopic() throws Exception {
        Session sending = session("a");
        ActiveMQTopic gold = new ActiveMQTopic("last." + name + ".gold");
        MessageProducer hasty = sending.createProducer(gold);
        hasty.setDeliveryMode(DeliveryMode.NON_PERSISTENT);
        MessageConsumer witness = session("a").createConsumer(gold);
        hasty.send(sending.createTextMessage("old"));
        hasty.send(sending.createTextMessage("gold"));
        expect(witness, "old gold");
        send(sending, new ActiveMQTopic("last." + name + ".tin"), "old tin");

        MessageConsumer late = session("c").createConsumer(retroactive("last." + name + ".>"));
        MessageConsumer plain = session("c").createConsumer(gold);
        expect(late, "gold tin");
        send(sending, gold, "1 2");
        expect(late, "1 2");
        expect(plain, "1 2");
    }

    @Test
    public void itGetsTheHistoryWithPrefetchZeroOrAsANewDurableSubscriber() throws Exception {
        String history = "history." + name;
        send(session("a"), new ActiveMQTopic(history), numbers(5));
        Session pulling = session("c", Session.AUTO_ACKNOWLEDGE, "jms.prefetchPolicy.all=0");
        MessageConsumer puller = pulling.createConsumer(retroactive(history));
        expect(puller, numbers(5));
        assertNull(puller.receiveNoWait());

        Connection named = connect("c", "jms.useRetroactiveConsumer=true&jms.clientID=" + name);
        Session session = named.createSession(false, Session.AUTO_ACKNOWLEDGE);
        expect(session.createDurableSubscriber(new ActiveMQTopic(history), "audit"), numbers(5));
    }

    @Test
    public void itIsAnOrdinaryConsumerWhereNothingIsRetained() throws Exception {
        send(session("a"), topic, "before");
        MessageConsumer consumer = session("c").createConsumer(retroactive(name));
        send(session("a"), topic, "after");
        expect(consumer, "after");
    }
}
