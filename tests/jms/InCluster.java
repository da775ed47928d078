import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertTrue;

import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;
import javax.jms.Connection;
import javax.jms.InvalidClientIDException;
import javax.jms.JMSException;
import javax.jms.JMSSecurityException;
import javax.jms.MessageConsumer;
import javax.jms.Session;
import javax.jms.Topic;
import javax.net.ssl.TrustManagerFactory;
import org.apache.activemq.ActiveMQConnectionFactory;
import org.apache.activemq.ActiveMQSslConnectionFactory;

/**
 * What takes more than publishing and consuming, in a network with access rules and TLS:
 * {@code InCluster SIDECAR BROKER CA_FILE TOKEN_FILE}.
 */
public final class InCluster {
    private InCluster() {}

    public static void main(String[] args) throws Exception {
        // ActiveMQ's threads would keep the process alive.
        Thread.currentThread().setUncaughtExceptionHandler((thread, cause) -> {
            cause.printStackTrace();
            System.exit(1);
        });
        assertEquals(3, Orders.run("tcp://" + args[0]).size());
        useAll(new ActiveMQConnectionFactory("any", "thing", "tcp://" + args[0]));

        KeyStore trusted = KeyStore.getInstance(KeyStore.getDefaultType());
        trusted.load(null, null);
        try (InputStream ca = Files.newInputStream(Path.of(args[2]))) {
            trusted.setCertificateEntry("ca", CertificateFactory.getInstance("X.509").generateCertificate(ca));
        }
        TrustManagerFactory trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
        trust.init(trusted);
        // The broker is reached through a forwarded port, under another name than its own.
        ActiveMQSslConnectionFactory direct = new ActiveMQSslConnectionFactory("ssl://" + args[1] + "?socket.verifyHostName=false");
        direct.setKeyAndTrustManagers(null, trust.getTrustManagers(), null);
        Fixture.refused(JMSSecurityException.class, "no token", () -> direct.createConnection().start());
        Fixture.refused(JMSSecurityException.class, "needs TLS", () -> new ActiveMQConnectionFactory("tcp://" + args[1]).createConnection().start());
        direct.setPassword(Files.readString(Path.of(args[3])));
        useAll(direct);
        System.exit(0);
    }

    private static void useAll(ActiveMQConnectionFactory factory) throws JMSException {
        factory.setClientID("billing");
        Connection connection = factory.createConnection();
        connection.start();
        Fixture.refused(InvalidClientIDException.class, "is in use", () -> factory.createConnection().start());
        Session session = connection.createSession(false, Session.AUTO_ACKNOWLEDGE);
        Topic topic = session.createTopic("invoices");
        session.createDurableSubscriber(topic, "all").close();
        Fixture.send(session, topic, "kept");
        MessageConsumer subscriber = session.createDurableSubscriber(topic, "all");
        Fixture.expect(subscriber, "kept");
        subscriber.close();
        session.unsubscribe("all");
        Fixture.send(session, session.createQueue("browsed"), "seen");
        assertTrue(session.createBrowser(session.createQueue("browsed")).getEnumeration().hasMoreElements());
        connection.close();
    }
}
