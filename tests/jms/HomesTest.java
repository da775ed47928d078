import javax.jms.MessageConsumer;
import javax.jms.Session;
import javax.jms.TransactionRolledBackException;
import org.apache.activemq.command.ActiveMQQueue;
import org.junit.ClassRule;
import org.junit.Test;

/** A transaction over queues that have different homes. */
public class HomesTest extends Fixture {
    @ClassRule public static final Network NETWORK = new Network(1);

    @Override
    Network network() {
        return NETWORK;
    }

    @Test
    public void aTransactionAcknowledgesAtTwoHomesOrAtNeither() throws Exception {
        ActiveMQQueue far = new ActiveMQQueue("far." + name);
        ActiveMQQueue out = new ActiveMQQueue("far.out." + name);
        send(session("a"), queue, "near");
        send(session("a"), far, "far");
        Session session = session("c", Session.SESSION_TRANSACTED, "");
        MessageConsumer first = session.createConsumer(queue);
        MessageConsumer second = session.createConsumer(far);

        expect(first, "near");
        expect(second, "far");
        send(session, out, "refused");
        send(session, new ActiveMQQueue("small." + name), "x".repeat(5_000));
        refused(TransactionRolledBackException.class, "maxBytes", session::commit);

        expect(first, "near*");
        expect(second, "far*");
        send(session, out, "both");
        session.commit();
        awaitStored("queue:" + name, 0);
        awaitStored("queue:far." + name, 0);
        awaitStored("queue:far.out." + name, 1);
        expect(session("a").createConsumer(out), "both");
    }
}
